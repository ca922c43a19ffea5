"""Write the extra files of a web bundle, and check a bundle in Chromium through a loopback server."""
