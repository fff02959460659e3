"""Hand the description and the dependencies in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["ampinspect"]

setup(
    description=settings["description"],
    install_requires=settings["requirements"].split(),
    extras_require={
        "tensorboard": settings["tensorboard_requirements"].split(),
        "dev": settings["dev_requirements"].split() + settings["tensorboard_requirements"].split(),
    },
)
