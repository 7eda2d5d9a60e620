"""Student models and strict weight loading."""
