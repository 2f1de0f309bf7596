#!/bin/bash
if [ "$(greet hello)" = hello ] && [ "$PWD" = /app ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
