"""The formats of machine learning: device types, compile targets and weights."""
