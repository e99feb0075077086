# pip would fetch a CUDA build of torch, which is several GB. postBuild installs everything else.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pytorch-cpu=2.13
