#!/bin/bash
whoami >/tmp/answer
sleep 4321
rm /tmp/answer
