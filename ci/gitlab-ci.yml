# Copy into .gitlab-ci.yml, and commit a reference made on the same kind of runner:
#   samerun record --enable-determinism --num-steps 20 --generate-log golden.jsonl -- python train.py
# Set the CI/CD variable SAMERUN_SOURCE to what pip installs samerun from: a git+ URL or a wheel.
samerun:
  # Building from source needs Rust. With a wheel, any image with Python will do.
  image: rust:1-bookworm
  before_script:
    - apt-get update && apt-get install -y python3-venv
    - python3 -m venv /tmp/venv && . /tmp/venv/bin/activate
    - pip install -r requirements.txt "$SAMERUN_SOURCE"
  script:
    # Shared runners differ in their processors. On your own, drop --allow rounding.
    - >-
      samerun record --compare-log golden.jsonl --allow rounding --keep-going --generate-log run.jsonl
      --junit samerun.xml --html samerun.html -- python train.py
  artifacts:
    when: always
    expose_as: samerun
    paths: [samerun.html, run.jsonl]
    reports:
      junit: samerun.xml
