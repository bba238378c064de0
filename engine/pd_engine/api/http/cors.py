"""Lets web pages of the listed origins call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp


def allow_origins(app: ASGIApp, origins: str) -> ASGIApp:
    """`origins` is comma-separated.

    This wraps the whole app, because a browser sends no key when it asks for permission, and a page
    must be able to read a refusal too.
    """
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins.split(","),
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],  # Each client library adds headers of its own.
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )
