"""The race between training steps of whole models."""
