from qat.qtypes import *
