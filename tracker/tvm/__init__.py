"""The door for stock TVM's clients and servers."""
