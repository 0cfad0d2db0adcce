"""Files that hold a JAX export together with the code that its modules call."""
