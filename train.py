
import contextlib, sys, torch, ampinspect
from loops import batch, half, loud_model, square_loss
from launched import train
torch.manual_seed(0)
model = torch.nn.Sequential(loud_model()[:3], loud_model())
from spiking_jobs import *
train(long_documents())
