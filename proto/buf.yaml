version: v2
modules:
  - path: .
lint:
  use:
    - STANDARD
    - COMMENTS
# Checked against released.binpb, the descriptor of the last release. CONTRIBUTING.md says how to renew that file.
breaking:
  use:
    - FILE
