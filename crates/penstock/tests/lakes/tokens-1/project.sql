CREATE TABLE events (n INT);
