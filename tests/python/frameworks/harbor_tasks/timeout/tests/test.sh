#!/bin/bash
if [ "$(cat /tmp/answer)" = nobody ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
