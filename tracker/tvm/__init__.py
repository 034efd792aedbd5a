"""The listener for TVM's own clients and servers."""
