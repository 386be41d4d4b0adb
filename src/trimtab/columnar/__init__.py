"""Tables, columns, value coercion and hashing."""
