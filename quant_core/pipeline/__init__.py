"""From a model's layers to packed weights and a report. The library, the command line and the nodes all use it."""
