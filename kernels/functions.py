"""The one list of the built-in kernel functions."""

from .algorithms.adabelief import adabelief as adabelief
from .algorithms.adabound import adabound as adabound
from .algorithms.adadelta import adadelta as adadelta
from .algorithms.adafactor import adafactor as adafactor
from .algorithms.adagrad import adagrad as adagrad
from .algorithms.adam import adam as adam, adamw as adamw
from .algorithms.adamax import adamax as adamax
from .algorithms.adan import adan as adan
from .algorithms.ademamix import ademamix as ademamix
from .algorithms.adopt import adopt as adopt
from .algorithms.asgd import asgd as asgd
from .algorithms.cautiousadamw import cautiousadamw as cautiousadamw
from .algorithms.lamb import lamb as lamb
from .algorithms.lars import lars as lars
from .algorithms.lion import lion as lion
from .algorithms.muon import muon as muon
from .algorithms.nadam import nadam as nadam
from .algorithms.prodigy import prodigy as prodigy
from .algorithms.radam import radam as radam
from .algorithms.rmsprop import rmsprop as rmsprop
from .algorithms.rprop import rprop as rprop
from .algorithms.schedulefreeadamw import schedulefreeadamw as schedulefreeadamw
from .algorithms.sgd import sgd as sgd
from .algorithms.stableadamw import stableadamw as stableadamw
