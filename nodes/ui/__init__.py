"""This package holds what the nodes show: their widgets, the panel's data, and the method list's labels."""
