"""The HTTP APIs. Each module or package here has `router(service)`, and is served without being listed anywhere."""
