# `make docs` copies the README, docs/ and examples/ side by side, so that links work as they do in the repository.
site_name: voxfeed
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false
plugins: [search]
markdown_extensions: [tables, fenced_code]
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}
nav:
  - README.md
  - Start here: [docs/tour.md, docs/errors.md, docs/migrating.md, examples/README.md, docs/nnunet.md]
  - Files: [docs/formats.md, docs/dicom.md, docs/microscopy.md, docs/remote.md, docs/saving.md]
  - Samples: [docs/datasets.md, docs/tables.md, docs/labels.md, docs/transforms.md, docs/geometry.md]
  - Loading: [docs/loader.md, docs/batches.md, docs/memory.md, docs/report.md, docs/user-code.md, docs/caching.md]
  - Beyond one loop: [docs/predict.md, docs/scaling.md, docs/cli.md, docs/pictures.md]
  - Reference: [docs/api.md, docs/benchmarks.md, docs/platforms.md, docs/architecture.md]
