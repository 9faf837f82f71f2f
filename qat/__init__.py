from qat.qtypes import *
from qat.layers import *
from qat.convert import prepare, set_fastforward
from qat.plan import Plan
