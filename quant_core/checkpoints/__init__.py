"""Open a checkpoint of any dialect, load it into a module, save it, or convert it to another dialect."""
