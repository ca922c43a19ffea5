"""What `verify` does: it checks a bundle on this machine and in the browser, and compares models."""
