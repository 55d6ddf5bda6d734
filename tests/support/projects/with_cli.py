from classifier import Classifier, Points
from lightning.pytorch.cli import LightningCLI

LightningCLI(Classifier, Points)
