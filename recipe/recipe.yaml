schema_version: 1

context:
  build_number: 0
  shared_version: ${{ load_from_file("../shared/VERSION") | trim }}

recipe:
  name: nearops

source:
  path: ..

build:
  number: ${{ build_number }}
  skip: not linux

outputs:
  - package:
      name: nearops-shared
      version: ${{ shared_version }}
    build:
      noarch: generic
      script:
        - mkdir -p $PREFIX/share
        - cp -r shared $PREFIX/share/nearops-shared
    tests:
      - package_contents:
          files:
            - share/nearops-shared/cmake/nearops-shared-config.cmake

  # One output for each `operator` of variants.yaml.
  - package:
      name: nearops-${{ operator }}
      version: ${{ load_from_file("../packages/" ~ operator ~ "/pyproject.toml").project.version }}
    build:
      string: ${{ "cpu" if cuda_compiler_version == "None" else "cuda" ~ (cuda_compiler_version | version_to_buildstring) }}_h${{ hash }}_${{ build_number }}
      variant:
        use_keys: [cuda_compiler_version]
        down_prioritize_variant: ${{ 1 if cuda_compiler_version == "None" else 0 }}
      python:
        version_independent: true
      dynamic_linking:
        # `import torch` has loaded it by the time that ours is.
        missing_dso_allowlist: [libtorch.so]
      script:
        env:
          NEAROPS_CUDA: ${{ "0" if cuda_compiler_version == "None" else "1" }}
          TORCH_CUDA_ARCH_LIST: ${{ env.get("TORCH_CUDA_ARCH_LIST", default="7.5;8.0;9.0+PTX") }}
        content:
          - rm -r shared  # so that the build uses nearops-shared
          - $PYTHON -m pip install -v --no-deps --no-build-isolation ./packages/${{ operator }}
    requirements:
      build:
        - ${{ compiler("cxx") }}
        - ${{ stdlib("c") }}
        - cmake >=3.26
        - ninja
        - if: cuda_compiler_version != "None"
          then: ${{ compiler("cuda") }}
      host:
        - ${{ pin_subpackage("nearops-shared", exact=True) }}
        - python ${{ python_min }}.*
        - pip
        - scikit-build-core >=1.0
        - if: cuda_compiler_version != "None"
          then:
            - cuda-version ${{ cuda_compiler_version }}.*
            - cuda-cudart-static
      run:
        - python >=${{ python_min }}
        - pytorch >=2.10
      ignore_run_exports:
        by_name: [python_abi]
    tests:
      - python:
          imports:
            - nearops.${{ operator | replace("-", "_") }}
          pip_check: false

  # It takes the import name of another project, so it is opt-in, and cannot be installed beside that.
  - package:
      name: nearops-natten
      version: ${{ load_from_file("../packages/natten/pyproject.toml").project.version | split("+") | first }}
    build:
      noarch: python
      script: $PYTHON -m pip install -v --no-deps --no-build-isolation ./packages/natten
    requirements:
      host:
        - python ${{ python_min }}.*
        - pip
        - scikit-build-core >=1.0
      run:
        - python >=${{ python_min }}
        - nearops-local-attention >=${{ load_from_file("../packages/local-attention/pyproject.toml").project.version }}
      run_constraints:
        - natten <0a0
    tests:
      - python:
          imports: [natten]
          pip_check: false
    about:
      summary: nearops's stand-in for NATTEN, not the original

about:
  summary: PyTorch operators over neighbourhoods, with native CPU and CUDA kernels
  license: MIT
  license_file: LICENSE
