#!/bin/bash
if [ "$(cat /status)" = 137 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
