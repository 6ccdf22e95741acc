from ..runtime.route import Route

ROUTES: tuple[Route, ...] = ()
