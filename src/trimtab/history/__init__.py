"""`report` and `compare`: what trimtab's own topics recorded about a model. Nothing here runs a monitor."""
