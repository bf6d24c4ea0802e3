from npm_toolkit.diagnostics import clustering as clustering
from npm_toolkit.diagnostics import completion as completion
from npm_toolkit.diagnostics import geometry as geometry
from npm_toolkit.diagnostics import ranking as ranking
from npm_toolkit.diagnostics import svd as svd
