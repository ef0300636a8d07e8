"""Gets a run its machines and its controller, and releases them afterwards."""
