"""One `Backend` subclass per array library, and each library's overrides of operations."""
