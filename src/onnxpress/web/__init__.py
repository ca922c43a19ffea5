"""The browser: its JavaScript runtime, a loopback server, Chromium, and the files that a web bundle adds."""
