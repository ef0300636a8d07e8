"""The debugger. Only `hook` is loaded before a program uses it."""
