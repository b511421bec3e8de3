"""What a fit leaves: the network, the decision rule, and running them."""

from ._decision import Decision
from ._fitted import FittedModel
from ._head import Head
from ._in_distribution import InDistributionScorer
from ._inference import Embedder
from ._multilabel import TagDecision, TagHead
from ._network import Encoder, Network
from ._skorch import as_skorch_net
