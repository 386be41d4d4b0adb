"""What runs inside a service. It imports only the other packages of the guard's wheel."""
