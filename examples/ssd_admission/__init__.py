"""Read admission for an SSD with a replica, based on Heimdall."""
