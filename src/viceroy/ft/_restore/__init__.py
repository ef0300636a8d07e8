"""What a group of fixed size needs to go on after all of its ranks have been restarted."""
