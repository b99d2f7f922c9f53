"""What the nodes show: their widgets, the panel's data, and the route that gives guidance."""
