# Copy to .github/workflows/samerun.yml, and commit a reference made on the same kind of runner:
#   samerun record --enable-determinism --num-steps 20 --generate-log golden.jsonl -- python train.py
# Set the repository variable SAMERUN_SOURCE to what pip installs samerun from: a git+ URL or a wheel.
name: samerun
on: [push, pull_request]
permissions:
  contents: read
jobs:
  compare:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt "$SAMERUN_SOURCE"
        env:
          SAMERUN_SOURCE: ${{ vars.SAMERUN_SOURCE }}
      # Hosted runners differ in their processors. On your own, drop --allow rounding here and below.
      - name: Compare a run with the reference
        run: >-
          samerun record --compare-log golden.jsonl --allow rounding --keep-going --generate-log run.jsonl
          --format github --html samerun.html -- python train.py
      - name: Write the job summary
        if: ${{ !cancelled() }}
        run: samerun compare golden.jsonl run.jsonl --allow rounding --format markdown >> "$GITHUB_STEP_SUMMARY" || true
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: samerun
          path: |
            samerun.html
            run.jsonl
