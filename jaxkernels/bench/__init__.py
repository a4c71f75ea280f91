"""The command `python -m jaxkernels.bench`. Its flags are public; its modules are not."""
