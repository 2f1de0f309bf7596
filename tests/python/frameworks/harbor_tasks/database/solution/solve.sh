#!/bin/bash
psql --command "INSERT INTO answers VALUES (42)"
