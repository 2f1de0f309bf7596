#!/bin/bash
if [ "$(psql --tuples-only --no-align --command "SELECT * FROM answers")" = 42 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
