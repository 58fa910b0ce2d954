"""HTTP only: the app, problems, admission, metrics and the page."""
