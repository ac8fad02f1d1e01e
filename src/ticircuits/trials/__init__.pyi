from .comparison import Comparison as Comparison
from .comparison import compare as compare
from .reading import read_trials as read_trials
from .recovery import Recovery as Recovery
from .table import Trials as Trials
