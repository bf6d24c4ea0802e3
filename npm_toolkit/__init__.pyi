from npm_toolkit import datasets as datasets
from npm_toolkit import diagnostics as diagnostics
from npm_toolkit import notices as notices
from npm_toolkit import plots as plots
from npm_toolkit.clustering.estimator import SubspaceClustering as SubspaceClustering
from npm_toolkit.clustering.lasso.codes import sparse_codes as sparse_codes
from npm_toolkit.clustering.private.cluster import private_cluster as private_cluster
from npm_toolkit.clustering.private.results import PrivateLabels as PrivateLabels
from npm_toolkit.clustering.private.results import PrivateLandmarks as PrivateLandmarks
from npm_toolkit.clustering.private.results import PrivateSubspaces as PrivateSubspaces
from npm_toolkit.completion.fits.complete import complete as complete
from npm_toolkit.completion.model.base import Model as Model
from npm_toolkit.completion.model.rating_model import RatingModel as RatingModel
from npm_toolkit.completion.model.rating_model import load_model as load_model
from npm_toolkit.completion.private.complete import private_complete as private_complete
from npm_toolkit.engine.power_method import PowerResult as PowerResult
from npm_toolkit.engine.power_method import noisy_power_method as noisy_power_method
from npm_toolkit.privacy.ledger import Ledger as Ledger
from npm_toolkit.privacy.receipt import Receipt as Receipt
from npm_toolkit.privacy.units import Entry as Entry
from npm_toolkit.privacy.units import Row as Row
from npm_toolkit.privacy.units import Spectral as Spectral
from npm_toolkit.svd.pca import PrivatePCA as PrivatePCA
from npm_toolkit.svd.private import SVDResult as SVDResult
from npm_toolkit.svd.private import private_svd as private_svd

__version__: str
