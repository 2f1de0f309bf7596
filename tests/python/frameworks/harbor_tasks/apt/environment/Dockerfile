FROM sandboxd-test/bootstrap:2
# The image has its own package repository, because the tests have no network.
COPY control /package/DEBIAN/
RUN mkdir -p /package/usr/bin /repository && cp /usr/bin/echo /package/usr/bin/greet \
 && dpkg-deb --build /package /repository/greet.deb && cd /repository \
 && { cat /package/DEBIAN/control; echo "Filename: ./greet.deb"; echo "Size: $(stat -c %s greet.deb)"; \
      echo "SHA256: $(sha256sum <greet.deb | cut -c -64)"; } >Packages \
 && rm -rf /package /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] copy:/repository ./' >/etc/apt/sources.list
WORKDIR /app
