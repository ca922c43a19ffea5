"""Serve a loaded model over HTTP, in the protocols that existing clients use."""
