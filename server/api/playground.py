from importlib.resources import files

from aiohttp import web


async def page(http: web.Request) -> web.Response:
    """A chat playground, with live plots."""
    return web.Response(body=files(__package__).joinpath("playground.html").read_bytes(), content_type="text/html")
