#!/bin/bash
apt-get update && apt-get install --yes greet
