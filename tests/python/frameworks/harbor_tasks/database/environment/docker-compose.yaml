services:
  main:
    depends_on:
      db:
        condition: service_healthy
  db:
    image: sandboxd-test/postgres:2
    user: postgres
    volumes:
      - ./start-database:/start-database:ro
    command: sh /start-database
    healthcheck:
      test: psql --host 127.0.0.1 --command 'SELECT * FROM answers'
      interval: 500ms
      retries: 120
