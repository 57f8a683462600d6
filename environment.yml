# conda env create -f environment.yml && conda activate accumlab && accumlab lab
name: accumlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.10
  - jupyterlab>=4.3
  - ipywidgets>=7.7
  - anywidget>=0.9
  - matplotlib-base>=3.9
  - numpy>=1.26
  - cloudpickle>=3
  - psutil>=5.9
  - setuptools
  - pip
  - pip:
      - -e .[peers]
