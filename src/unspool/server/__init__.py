"""The HTTP server and the web page. `app.create_app` is the way in."""
