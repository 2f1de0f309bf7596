#!/bin/bash
dd if=/dev/zero of=/dev/null bs=512M count=1
echo $? >status
